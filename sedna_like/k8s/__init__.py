"""Kubernetes support: the FederatedLearningJob custom resource, its manifests and the operator."""
