"""The trainer-to-server protocol, free of any host: weights, receipts, deadlines, supervision."""
