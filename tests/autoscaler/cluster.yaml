cluster_name: demo
provider:
  type: local
max_workers: 8
upscaling_speed: 1.5
idle_timeout_minutes: 2
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
  cpu:
    resources: {CPU: 4, memory: 8000000000}
    min_workers: 1
    max_workers: 6
  gpu:
    resources: {CPU: 8, GPU: 1}
    labels: {zone: east}
    idle_timeout_s: 30
