apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: "$name"
spec:
  scaleTargetRef: { name: "$name" }
  minReplicaCount: 2 # never 0, since the workers serve the metric
  maxReplicaCount: 10
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-server.monitoring.svc # your Prometheus
        # Each worker reports the whole deployment's demand. Add a namespace if this runs in several.
        query: max(quiesce_demand{app="$name"})
        threshold: "$concurrency" # worker.concurrency
        ignoreNullValues: "false" # a query that finds nothing is then an error, and does not scale down
