groups:
  - name: obsray
    rules:
      - alert: ObsrayNodeLost
        expr: sum by (reason) (increase(obsray_node_deaths_total{reason!~"DRAINED|SHUTDOWN|IDLE"}[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: A node was lost ({{ $labels.reason }})
          description: Run `obsray events --name node.dead`, then `obsray why` with the node's id.

      - alert: ObsrayTasksFailing
        expr: |
          sum by (label) (rate(obsray_task_attempts_total{state="FAILED"}[5m]))
            / sum by (label) (rate(obsray_task_attempts_total[5m])) > 0.1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Over a tenth of the attempts of {{ $labels.label }} fail
          description: Run `obsray events --name task.failed --since 10m`.

      - alert: ObsrayWorkInfeasible
        expr: sum by (entity) (obsray_waiting{reason="INFEASIBLE"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: No node could run some waiting work ({{ $labels.entity }})
          description: Run `obsray status` to see what is asked for, then add such a node or ask for less.

      - alert: ObsrayActorCrashLoop
        expr: sum by (label) (increase(obsray_actor_restarts_total[10m])) >= 3
        labels:
          severity: warning
        annotations:
          summary: The actor {{ $labels.label }} keeps restarting
          description: Run `obsray events --name actor.restarting --since 10m`.

      - alert: ObsrayFinding
        expr: max by (reason) (obsray_findings{reason!="INFEASIBLE"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: obsray has an open finding ({{ $labels.reason }})
          description: Run `obsray why` to see its culprit.

      - alert: ObsrayEventsLost
        expr: |
          sum(increase(obsray_events_lost_total[10m])) > 0
            or sum by (sink) (increase(obsray_sink_records_total{outcome=~"rejected|expired"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: Events were lost, or did not reach a sink
          description: Run `obsray audit`, and `obsray events --name telemetry.gap` for the cause.

      - alert: ObsraySinkBehind
        expr: max by (sink) (obsray_sink_lag_seconds) > 120
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The sink {{ $labels.sink }} is over two minutes behind
          description: Run `obsray events --name telemetry.sink_down`. Events wait until the history's limits.
