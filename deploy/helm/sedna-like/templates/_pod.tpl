{{/* The pod of a command. It takes the chart as `root`, the command's `name` and its `values`. */}}
{{- define "sedna-like.pod" -}}
{{- $images := .root.Values.images }}
{{- $prefix := ternary "" (printf "%s/" (trimSuffix "/" $images.registry)) (empty $images.registry) }}
{{- $tag := $images.tag | default .root.Chart.AppVersion -}}
automountServiceAccountToken: false
{{- with .values.serviceAccount }}
serviceAccountName: {{ quote . }}
{{- end }}
# A Service named sedna-like-x would set variables that the command reads as settings.
enableServiceLinks: false
imagePullSecrets: [{{ range $images.pullSecrets }}{name: {{ quote . }}}, {{ end }}]
securityContext:
  runAsNonRoot: true
  {{- if not .root.Values.anyUser }}
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- with .values.tlsSecret }}
  - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 288}}
  {{- end }}
  {{- with .values.configMap }}
  - {name: code, configMap: {name: {{ quote . }}}}
  {{- end }}
  {{- with .values.claim }}
  - {name: data, persistentVolumeClaim: {claimName: {{ quote . }}}}
  {{- end }}
containers:
  - name: {{ .name }}
    image: {{ .values.image | default (printf "%ssedna-like-worker:%s" $prefix $tag) | quote }}
    command: [sedna-like, {{ .name }}, --log-format={{ .root.Values.logFormat }}]
    args: {{ toJson (concat .flags .values.args) }}
    env:
      - {name: HOME, value: /tmp}
      - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
    {{- with .values.envSecret }}
    envFrom: [{secretRef: {name: {{ quote . }}}}]
    {{- end }}
    {{- if .values.configMap }}
    workingDir: /code
    {{- end }}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      {{- range $volume, $source := dict "tls" .values.tlsSecret "code" .values.configMap "data" .values.claim }}
      {{- if $source }}
      - {name: {{ $volume }}, mountPath: /{{ $volume }}}
      {{- end }}
      {{- end }}
    resources: {{ toJson .values.resources }}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      readOnlyRootFilesystem: true
{{- end }}
