{{/*
The pod of a command. It takes the chart as `root`, and the command's `name`, `values` and `flags`.
`image` names another of the two images than the worker's.
*/}}
{{- define "sedna-like.pod" -}}
{{- $images := .root.Values.images }}
{{- $prefix := ternary "" (printf "%s/" (trimSuffix "/" $images.registry)) (empty $images.registry) }}
{{- $tag := $images.tag | default .root.Chart.AppVersion }}
{{- $isSite := eq .name "site" -}}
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
  # Or else each start would open the files that only their owner may read to the group.
  fsGroupChangePolicy: OnRootMismatch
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
  {{- if $isSite }}
  - {name: state, persistentVolumeClaim: {claimName: {{ quote .values.stateClaim }}}}
  - {name: config, configMap: {name: {{ .root.Release.Name }}-site}}
  {{- end }}
containers:
  - name: {{ .name }}
    image: {{ .values.image | default (printf "%ssedna-like-%s:%s" $prefix (.image | default "worker") $tag) | quote }}
    command: [sedna-like, {{ .name }}, {{ if $isSite }}run, {{ end }}--log-format={{ .root.Values.logFormat }}]
    args: {{ toJson (concat .flags (.values.args | default list)) }}
    env:
      - {name: HOME, value: /tmp}
      - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
    {{- with .values.envSecret }}
    envFrom: [{secretRef: {name: {{ quote . }}}}]
    {{- end }}
    {{- if .values.configMap }}
    workingDir: /code
    {{- else if $isSite }}
    workingDir: /site
    {{- end }}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      {{- range $volume, $source := dict "tls" .values.tlsSecret "code" .values.configMap "data" .values.claim }}
      {{- if $source }}
      - {name: {{ $volume }}, mountPath: /{{ $volume }}, readOnly: {{ $isSite }}}
      {{- end }}
      {{- end }}
      {{- if $isSite }}
      - {name: state, mountPath: /site}
      - {name: config, mountPath: /site/site.toml, subPath: site.toml, readOnly: true}
      {{- end }}
    resources: {{ toJson .values.resources }}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      readOnlyRootFilesystem: true
{{- end }}
