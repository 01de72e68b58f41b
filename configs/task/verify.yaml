name: verify
summary: verify more widely, and do not time
