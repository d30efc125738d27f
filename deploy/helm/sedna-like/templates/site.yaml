{{- if .Values.site.enabled }}
{{- $site := .Values.site }}
{{- if not (and $site.config $site.tlsSecret $site.stateClaim) }}
{{- fail "site needs its config, a tlsSecret, and a stateClaim in which its decisions and ledgers outlast the pod." }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-site
  namespace: {{ .Release.Namespace | quote }}
data:
  site.toml: {{ toJson $site.config }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-site
  namespace: {{ .Release.Namespace | quote }}
spec:
  # Never two at once: a folder has one service.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: sedna-like
      app.kubernetes.io/component: site
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  template:
    metadata:
      labels: *labels
      # A changed site.toml replaces the pod.
      annotations: {sedna-like.io/config: {{ sha256sum $site.config | quote }}}
    spec:
      # The pod's first process then collects the processes that an ended worker leaves.
      shareProcessNamespace: true
      {{- include "sedna-like.pod" (dict "root" . "name" "site" "values" $site "flags" list) | nindent 6 }}
{{- end }}
