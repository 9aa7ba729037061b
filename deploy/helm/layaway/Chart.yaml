apiVersion: v2
name: layaway
description: One address in front of all your devices. LLM serving over gRPC and HTTP.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
