# Three nodes on a database of yours. First build and push the image, and make the two secrets:
#
#   kubectl create secret generic outlast-store --from-literal=url=postgres://outlast:PASSWORD@db/outlast
#   outlast secure secrets --host outlast
#   kubectl create secret generic outlast-secure --from-file=secrets/{ca.pem,server.pem,server.key,admin.sha256}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outlast
spec:
  replicas: 3
  strategy:
    # For a release that raises the stored format, scale to 0 first.
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app: outlast }
  template:
    metadata:
      labels: { app: outlast }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532 }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: outlast }
      containers:
        - name: outlast
          image: outlast:0.1.0
          env:
            - name: OUTLAST_STORE
              valueFrom: { secretKeyRef: { name: outlast-store, key: url } }
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            # With IPv6, put brackets around the address.
            - { name: OUTLAST_CLUSTER_LISTEN, value: "$(POD_IP):7234" }
            - { name: OUTLAST_SECURE, value: /secure }
            # Time for the Service to stop sending clients here.
            - { name: OUTLAST_DRAIN_SECONDS, value: "5" }
          ports:
            - { name: grpc, containerPort: 7233 }
            - { name: https, containerPort: 8233 }
            - { name: cluster, containerPort: 7234 }
          readinessProbe:
            httpGet: { path: /ready, port: https, scheme: HTTPS }
            periodSeconds: 2
          # A node answers nothing while it migrates the store.
          startupProbe:
            httpGet: { path: /health, port: https, scheme: HTTPS }
            periodSeconds: 2
            failureThreshold: 43200
          livenessProbe:
            httpGet: { path: /health, port: https, scheme: HTTPS }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: secure, mountPath: /secure, readOnly: true }
      volumes:
        - name: secure
          secret: { secretName: outlast-secure, defaultMode: 0440 }
---
apiVersion: v1
kind: Service
metadata:
  name: outlast
spec:
  selector: { app: outlast }
  ports:
    - { name: grpc, port: 7233, targetPort: grpc }
    - { name: https, port: 8233, targetPort: https }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outlast
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: outlast }
