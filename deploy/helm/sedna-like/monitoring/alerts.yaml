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
          summary: The certificate of {{ or $labels.worker "the aggregator" }} in {{ $labels.federated_job }} has less than 30 days left.
          description: Delete its Secret, and the operator issues another. Elsewhere, run sedna-like certs renew.
