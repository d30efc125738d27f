# For a Prometheus in the cluster that is configured by hand. It must be allowed to watch pods,
# and its namespace needs the label sedna-like.io/metrics=allowed.
scrape_configs:
  - job_name: sedna-like
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: sedna-like.io/job}
      - role: pod
        selectors:
          - {role: pod, label: "app.kubernetes.io/name=sedna-like,app.kubernetes.io/component=serve"}
      # A hub gives each job's series the label federated_job itself.
      - role: pod
        selectors:
          - {role: pod, label: "app.kubernetes.io/name=sedna-like,app.kubernetes.io/component=hub"}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name, __meta_kubernetes_pod_phase]
        regex: metrics;Running
        action: keep
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_label_sedna_like_io_job], target_label: federated_job}
      - {source_labels: [__meta_kubernetes_pod_label_sedna_like_io_site], target_label: worker}
