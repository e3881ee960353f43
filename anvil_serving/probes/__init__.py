"""The streaming client, and the checks that both transitions and evaluations run."""
