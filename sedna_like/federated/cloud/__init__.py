"""The parts of the aggregator: its gRPC service, upload handling, storage and progress reports."""
