apiVersion: v2
name: raykorn
description: A batch scheduler with YuniKorn's queues, quotas, gangs and preemption
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
