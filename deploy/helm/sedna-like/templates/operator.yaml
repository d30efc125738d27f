{{- if .Values.operator.enabled }}
{{- $prefix := ternary "" (printf "%s/" (trimSuffix "/" .Values.images.registry)) (empty .Values.images.registry) }}
{{- $tag := .Values.images.tag | default .Chart.AppVersion }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace | quote }}
spec:
  # Never two at once: both would make keys.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: sedna-like
      app.kubernetes.io/component: operator
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      # A Service named sedna-like-x would set variables that the command reads as settings.
      enableServiceLinks: false
      {{- with .Values.images.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.anyUser }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: "{{ $prefix }}sedna-like-aggregator:{{ $tag }}"
          command: [sedna-like]
          args:
            - operator
            {{- with .Values.watchNamespace }}
            - --namespace={{ . }}
            {{- end }}
            - --aggregator-image={{ $prefix }}sedna-like-aggregator:{{ $tag }}
            - --worker-image={{ $prefix }}sedna-like-worker:{{ $tag }}
            {{- if .Values.anyUser }}
            - --any-user
            {{- end }}
            - --metrics-listen=[$(POD_IP)]:7364
            - --log-format={{ .Values.logFormat }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # Each job's NetworkPolicy admits the operator from this namespace to its metrics.
            - name: POD_NAMESPACE
              value: {{ .Release.Namespace | quote }}
          ports:
            - {name: metrics, containerPort: 7364}
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 12
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
{{- end }}
