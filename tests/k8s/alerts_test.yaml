# For `promtool test rules`. Each alert has a job that is well, and one that is not.
rule_files: [../../deploy/helm/sedna-like/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'sedna_like_round_started_timestamp_seconds{federated_job="well"}', values: 60+60x80}
      - {series: 'sedna_like_round_started_timestamp_seconds{federated_job="ill"}', values: 60+0x80}
      - {series: 'sedna_like_below_quorum{federated_job="well"}', values: 0 1 1 0+0x80}
      - {series: 'sedna_like_below_quorum{federated_job="ill"}', values: 0 1+0x80}
      - {series: 'sedna_like_updates_rejected_total{federated_job="well", reason="stale"}', values: 3+0x80}
      - {series: 'sedna_like_updates_rejected_total{federated_job="ill", reason="not_finite"}', values: 0 0 1+0x80}
      - {series: 'sedna_like_store_failures_total{federated_job="well"}', values: 0 0 0 0 0 0 0 0 4+0x80}
      - {series: 'sedna_like_store_failures_total{federated_job="ill"}', values: 0+12x80}
      - {series: 'sedna_like_certificate_expiry_timestamp_seconds{federated_job="well"}', values: 2700000+0x80}
      - {series: 'sedna_like_certificate_expiry_timestamp_seconds{federated_job="ill"}', values: 2500000+0x80}
      - {series: 'sedna_like_certificate_expiry_timestamp_seconds{federated_job="ill", worker="a"}', values: 60+0x80}
    alert_rule_test:
      - {alertname: FederatedRoundStalled, eval_time: 70m}
      - alertname: FederatedRoundStalled
        eval_time: 76m
        exp_alerts:
          - exp_labels: {federated_job: ill, severity: warning}
            exp_annotations:
              summary: A round of ill has been open for 1h 15m 0s.
              description: The dashboard, or sedna_like_worker_awaited, names the sites that it waits for.
      - {alertname: FederatedRoundBelowQuorum, eval_time: 2m}
      - alertname: FederatedRoundBelowQuorum
        eval_time: 12m
        exp_alerts:
          - exp_labels: {federated_job: ill, severity: warning}
            exp_annotations:
              summary: Too few sites answer for ill to close its round.
              description: The aggregator's log says who is missing, and why.
      - alertname: FederatedUpdatesRejected
        eval_time: 3m
        exp_alerts:
          - exp_labels: {federated_job: ill, reason: not_finite, severity: warning}
            exp_annotations:
              summary: ill has rejected updates as not_finite.
              description: sedna-like history names the sites.
      - {alertname: FederatedUpdatesRejected, eval_time: 40m}
      - alertname: FederatedCheckpointsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {federated_job: ill, severity: critical}
            exp_annotations:
              summary: ill cannot store its rounds.
              description: Training waits for the store. The aggregator's log has the store's answer.
      - alertname: FederatedCertificateExpiring
        eval_time: 5m
        exp_alerts:
          - exp_labels: {federated_job: ill, severity: warning}
            exp_annotations:
              summary: The certificate of the aggregator in ill has less than 30 days left.
              description: &renew Delete its Secret, and the operator issues another. Elsewhere, run sedna-like certs renew.
          - exp_labels: {federated_job: ill, worker: a, severity: warning}
            exp_annotations:
              summary: The certificate of a in ill has less than 30 days left.
              description: *renew
