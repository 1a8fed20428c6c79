apiVersion: v2
name: raykorn
description: A batch scheduler with YuniKorn's queues, quotas, gangs and preemption
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.28.0-0"
