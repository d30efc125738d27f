{{- if .Values.hub.enabled }}
{{- $hub := .Values.hub }}
{{- $console := ternary "[$(POD_IP)]" "127.0.0.1" $hub.exposeConsole }}
{{- $flags := list "--listen=[$(POD_IP)]:7363" (printf "--http=%s:8080" $console) "--metrics-listen=[$(POD_IP)]:9090" "--tls-dir=/tls" }}
{{- if not $hub.tlsSecret }}
{{- fail "hub needs a tlsSecret, since without certificates every caller would be an admin." }}
{{- end }}
{{- if not (regexMatch "(^| )--store[= ]" (join " " $hub.args)) }}
{{- if not $hub.claim }}
{{- fail "hub needs a claim, or else --store=s3://bucket/prefix among its args, or its jobs would be lost with its pod." }}
{{- end }}
{{- $flags = append $flags "--store=/data/store" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-hub
  namespace: {{ .Release.Namespace | quote }}
spec:
  # Never two at once: a store has one hub.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: sedna-like
      app.kubernetes.io/component: hub
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  template:
    metadata:
      labels: *labels
    spec:
      {{- include "sedna-like.pod" (dict "root" . "name" "hub" "image" "aggregator" "values" $hub "flags" $flags) | nindent 6 }}
          ports:
            - {name: grpc, containerPort: 7363}
            - {name: console, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            tcpSocket: {port: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-hub
  namespace: {{ .Release.Namespace | quote }}
spec:
  type: {{ $hub.serviceType }}
  selector:
    app.kubernetes.io/component: hub
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  ports:
    - {name: grpc, port: 7363, appProtocol: tls}
    {{- if $hub.exposeConsole }}
    - {name: console, port: 8080, appProtocol: https}
    {{- end }}
---
# The metrics name the jobs and the sites, and have no TLS. The other ports ask for a certificate.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-hub
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: hub
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  ingress:
    - ports: [{port: 7363}, {port: 8080}]
    - ports: [{port: 9090}]
      from: [{namespaceSelector: {matchLabels: {sedna-like.io/metrics: allowed}}}]
{{- end }}
