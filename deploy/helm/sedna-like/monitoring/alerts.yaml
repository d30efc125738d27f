groups:
  - name: sedna-like
    rules:
      - alert: FederatedRoundStalled
        # No round has been stored for longer than the default round_timeout.
        expr: time() - (sedna_like_round_started_timestamp_seconds > 0) > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A round of {{ $labels.federated_job }} has been open for {{ $value | humanizeDuration }}.
          description: The dashboard, or sedna_like_worker_awaited, names the sites that it waits for.
      - alert: FederatedRoundBelowQuorum
        expr: sedna_like_below_quorum == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Too few sites answer for {{ $labels.federated_job }} to close its round.
          description: The aggregator's log says who is missing, and why.
      - alert: FederatedUpdatesRejected
        expr: increase(sedna_like_updates_rejected_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.federated_job }} has rejected updates as {{ $labels.reason }}."
          description: sedna-like history names the sites.
      - alert: FederatedCheckpointsFailing
        expr: increase(sedna_like_store_failures_total[3m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.federated_job }} cannot store its rounds."
          description: Training waits for the store. The aggregator's log has the store's answer.
      - alert: FederatedCertificateExpiring
        expr: (sedna_like_certificate_expiry_timestamp_seconds > 0) - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ with $labels.federated_job }}{{ or $labels.worker "the aggregator" }} in {{ . }}{{ else }}{{ $labels.instance }}{{ end }} has less than 30 days left.
          description: Delete its Secret, and the operator issues another. Elsewhere, run sedna-like certs renew.
      - alert: EdgeInputsDrifted
        expr: sedna_like_edge_input_drift > 1
        labels: {severity: warning}
        annotations:
          summary: The inputs of {{ $labels.instance }} have moved from what its model knows.
          description: Check the sensor or the light. If the change is real, label new rows and retrain.
      - alert: EdgePredictionsDrifted
        expr: sedna_like_edge_prediction_drift > 0.3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The shares of the classes at {{ $labels.instance }} have changed.
          description: sedna_like_edge_class_rows_total shows which.
      - alert: EdgeAuditDisagrees
        expr: |
          sum without (outcome) (increase(sedna_like_edge_audited_rows_total{outcome="disagreed"}[1h]))
          > 5 + 0.1 * sum without (outcome) (increase(sedna_like_edge_audited_rows_total[1h]))
        labels: {severity: warning}
        annotations:
          summary: The cloud disagrees with over a tenth of the easy rows of {{ $labels.instance }}.
          description: Its model is sure of answers that are probably wrong.
      - alert: EdgeModelRefused
        expr: sedna_like_edge_model_refused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The device {{ $labels.instance }} refuses a new version of its model.
          description: sedna-like status --server says why.
      - alert: HubJobFailed
        expr: sedna_like_hub_job_state{state="failed"} == 1
        labels: {severity: warning}
        annotations:
          summary: The job {{ $labels.federated_job }} has failed at the hub.
          description: sedna-like jobs show says why. Submit it again, or stop it.
      - alert: HubSiteOffline
        expr: sedna_like_hub_site_online == 0 and max_over_time(sedna_like_hub_site_online[7d]) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The site {{ $labels.site }} has lost its connection to the hub.
          description: Ask there whether sedna-like site run is running, and what its log says.
