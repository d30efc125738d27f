{{- if .Values.operator.enabled }}
{{- $kind := ternary "ClusterRole" "Role" (empty .Values.watchNamespace) }}
{{- $name := printf "%s-%s-operator" .Release.Namespace .Release.Name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
rules:
  - {apiGroups: [sedna-like.io], resources: [federatedlearningjobs], verbs: [get, list, watch]}
  - {apiGroups: [sedna-like.io], resources: [federatedlearningjobs/status], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [services], verbs: [get, create, patch]}
  # By name only: it cannot list or watch Secrets.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, patch, delete]}
  # To say why a pod does not run.
  - {apiGroups: [""], resources: [configmaps, persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
  # And, with patch, to stop the pods of a failed job without deleting their logs.
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}-operator
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
