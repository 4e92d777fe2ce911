"""Running a deployment: tools shared between processes, health, traces, the inspector and the doctor."""
