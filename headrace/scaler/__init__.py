"""`headrace scaler`: tells the autoscaler how many pods each queue's measured work needs."""
