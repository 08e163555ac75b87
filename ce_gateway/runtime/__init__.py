"""What any server process needs: sockets, tasks, logs, ids and time."""
