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
  - interval: 1m
    input_series:
      - {series: 'sedna_like_edge_input_drift{instance="well"}', values: 0.3+0x20}
      - {series: 'sedna_like_edge_input_drift{instance="ill"}', values: 2+0x20}
      - {series: 'sedna_like_edge_prediction_drift{instance="well"}', values: 0+0x12 0.5+0x8}
      - {series: 'sedna_like_edge_prediction_drift{instance="ill"}', values: 0.5+0x20}
      - {series: 'sedna_like_edge_audited_rows_total{instance="well", outcome="agreed"}', values: 0+50x20}
      - {series: 'sedna_like_edge_audited_rows_total{instance="well", outcome="disagreed"}', values: 0+2x20}
      - {series: 'sedna_like_edge_audited_rows_total{instance="ill", outcome="agreed"}', values: 0+5x20}
      - {series: 'sedna_like_edge_audited_rows_total{instance="ill", outcome="disagreed"}', values: 0+2x20}
      - {series: 'sedna_like_edge_model_refused{instance="well"}', values: 0+0x20}
      - {series: 'sedna_like_edge_model_refused{instance="ill"}', values: 1+0x20}
    alert_rule_test:
      - alertname: EdgeInputsDrifted
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              summary: The inputs of ill have moved from what its model knows.
              description: Check the sensor or the light. If the change is real, label new rows and retrain.
      - alertname: EdgePredictionsDrifted
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              summary: The shares of the classes at ill have changed.
              description: sedna_like_edge_class_rows_total shows which.
      - alertname: EdgeAuditDisagrees
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              summary: The cloud disagrees with over a tenth of the easy rows of ill.
              description: Its model is sure of answers that are probably wrong.
      - alertname: EdgeModelRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              summary: The device ill refuses a new version of its model.
              description: sedna-like status --server says why.
  - interval: 1m
    input_series:
      - {series: 'sedna_like_hub_job_state{federated_job="well", state="running"}', values: 1+0x40}
      - {series: 'sedna_like_hub_job_state{federated_job="ill", state="failed"}', values: 1+0x40}
      - {series: 'sedna_like_hub_site_online{site="well"}', values: 1 0 0 1+0x40}
      - {series: 'sedna_like_hub_site_online{site="retired"}', values: 0+0x40}
      - {series: 'sedna_like_hub_site_online{site="ill"}', values: 1 0+0x40}
    alert_rule_test:
      - alertname: HubJobFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {federated_job: ill, state: failed, severity: warning}
            exp_annotations:
              summary: The job ill has failed at the hub.
              description: sedna-like jobs show says why. Submit it again, or stop it.
      - alertname: HubSiteOffline
        eval_time: 35m
        exp_alerts:
          - exp_labels: {site: ill, severity: warning}
            exp_annotations:
              summary: The site ill has lost its connection to the hub.
              description: Ask there whether sedna-like site run is running, and what its log says.
