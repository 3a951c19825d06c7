"""Starting and stopping the dashboard and the backend."""
