"""Differential privacy for any ML framework: accounting, noise, DP-SGD and the budget ledger."""
