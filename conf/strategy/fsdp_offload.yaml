name: fsdp
offload: true
