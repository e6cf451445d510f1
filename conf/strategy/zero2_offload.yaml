name: zero2
offload: true
