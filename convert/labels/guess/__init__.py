"""What a LIST means, where no option says so. The output format has no say in that."""
