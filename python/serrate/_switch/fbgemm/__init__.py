"""What stands in for FBGEMM."""
