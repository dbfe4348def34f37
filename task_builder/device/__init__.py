"""The phone side: from the client graph to a TFLite flatbuffer that Android can run."""
