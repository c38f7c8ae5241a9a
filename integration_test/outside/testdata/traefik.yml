# traefik reads this file twice: for its own settings, and for its routes.
global: {checkNewVersion: false, sendAnonymousUsage: false}
entryPoints:
  grpc: {address: "FRONT"}
providers:
  file: {filename: traefik.yml}
http:
  routers:
    all: {rule: "PathPrefix(`/`)", service: only}
  services:
    only:
      loadBalancer:
        servers: [{url: "h2c://BACK"}]
