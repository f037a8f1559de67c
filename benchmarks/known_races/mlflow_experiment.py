"""Races two jobs that each log a run to one experiment in mlflow's file store."""

import os

import mlflow

os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"


def operation(path, worker):
    mlflow.set_tracking_uri(f"file://{path}/mlruns")
    mlflow.set_experiment("nightly")
    with mlflow.start_run(run_name=worker):
        mlflow.log_metric("loss", 1)


def observe(path):
    client = mlflow.MlflowClient(f"file://{path}/mlruns")
    return sorted(
        (each.name, sorted(run.info.run_name for run in client.search_runs([each.experiment_id])))
        for each in client.search_experiments()
    )
