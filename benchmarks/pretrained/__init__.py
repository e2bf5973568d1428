"""The accuracy benchmark of the pretrained chart encoder."""
