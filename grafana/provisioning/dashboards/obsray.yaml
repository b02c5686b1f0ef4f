apiVersion: 1

providers:
  - name: obsray
    type: file
    folder: obsray
    updateIntervalSeconds: 30
    options:
      path: /etc/obsray/dashboards
