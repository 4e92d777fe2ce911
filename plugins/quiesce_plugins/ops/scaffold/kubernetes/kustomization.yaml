apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - workers.yaml
  - scaling.yaml
images:
  - name: "$name"
    newName: registry.example.com/$name # where you push the image
    newTag: "1"
