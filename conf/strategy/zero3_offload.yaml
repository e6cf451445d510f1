name: zero3
offload: true
