"""The adapters between ms-swift's trainers and the features. Each trainer's folder implements `backend.Backend`."""
