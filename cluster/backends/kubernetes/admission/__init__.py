"""The admission webhook, which the API server calls before it stores a pod or a ConfigMap.

It runs in the API's process, so it goes on answering while an actor restarts, and every instance
serves it, whether or not it holds the Lease.

    settings.py       the `admissionController.*` keys of the ConfigMaps
    rules.py          what is changed or refused in a pod, or in a controller's pod template
    reviewer.py       looks up what the rules need, and checks the ConfigMaps
    certificates.py   the certificate authorities, which the instances share through a Secret
    registration.py   tells the API server where to call, and tries whether it does
    webhook.py        the server, and the loop that keeps all this up to date
"""
