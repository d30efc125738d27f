{{- if .Values.monitoring.prometheusOperator }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  namespaceSelector:
    {{- if .Values.watchNamespace }}
    matchNames: [{{ quote .Values.watchNamespace }}]
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: sedna-like.io/job, operator: Exists}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_sedna_like_io_job], targetLabel: federated_job}
        - {sourceLabels: [__meta_kubernetes_pod_label_sedna_like_io_site], targetLabel: worker}
{{- range $name := list "serve" "hub" }}
{{- if (get $.Values $name).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $.Values.monitoring.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: {{ $name }}
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    grafana_dashboard: "1"
data:
  sedna-like.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
