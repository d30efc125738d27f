apiVersion: v2
name: sedna-like
description: The FederatedLearningJob resource and its operator
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.26.0-0"
