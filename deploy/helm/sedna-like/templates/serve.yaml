{{- if .Values.serve.enabled }}
{{- $flags := list "--listen=[$(POD_IP)]:7364" "--http=[$(POD_IP)]:8000" "--metrics-listen=[$(POD_IP)]:9090" }}
{{- if .Values.serve.tlsSecret }}
{{- $flags = append $flags "--tls-dir=/tls" }}
{{- else if not (has "--insecure" .Values.serve.args) }}
{{- fail "serve needs a tlsSecret, or else --insecure among its args." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-serve
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: {{ .Values.serve.replicas }}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: sedna-like
      app.kubernetes.io/component: serve
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  template:
    metadata:
      labels: *labels
    spec:
      {{- include "sedna-like.pod" (dict "root" . "name" "serve" "values" .Values.serve "flags" $flags) | nindent 6 }}
          ports:
            - {name: grpc, containerPort: 7364}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          # The port opens once the model is loaded.
          readinessProbe:
            tcpSocket: {port: grpc}
          # Requests still arrive while the Service learns that this pod is stopping.
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-serve
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    app.kubernetes.io/component: serve
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  ports:
    # Without appProtocol, a mesh such as Istio would take these names to mean plaintext.
    - {name: grpc, port: 7364, appProtocol: {{ if .Values.serve.tlsSecret }}tls{{ else }}grpc{{ end }}}
    - {name: http, port: 8000, appProtocol: {{ if .Values.serve.tlsSecret }}https{{ else }}http{{ end }}}
{{- end }}
