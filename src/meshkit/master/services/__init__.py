"""What a master serves beside jobs: key-value stores, the rendezvous of torchrun, and the status page."""
