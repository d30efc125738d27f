"""A job on Kubernetes: its resource, the manifests that it stands for, and the operator."""
