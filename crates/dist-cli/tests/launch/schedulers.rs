//! The variables of schedulers that the tests cannot run, each set with its source.

use crate::harness::{DISTKIT, Running, distkit, finish, with_variables};
use crate::launchers::{BENCH, met};
use crate::several_hosts::Master;
use crate::training::{TRAIN, undisturbed_hash, write_text};

/// `sbatch -n 4` under Slurm 22.05.8.
const BATCH: &str = "ENVIRONMENT=BATCH SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n01 SLURM_LOCALID=0 \
    SLURM_NNODES=1 SLURM_NODEID=0 SLURM_NPROCS=4 SLURM_NTASKS=4 SLURM_PROCID=0 \
    SLURM_TASKS_PER_NODE=4 SLURM_TASK_PID=4194303";
/// `srun --pty bash` under Slurm 22.05.8.
const SHELL: &str = "SLURM_JOB_ID=8 SLURM_JOB_NODELIST=n01 SLURM_LOCALID=0 SLURM_NNODES=1 \
    SLURM_NODEID=0 SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_PTY_PORT=39900 SLURM_STEPID=0 \
    SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n01 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1 \
    SLURM_TASKS_PER_NODE=1 SLURM_TASK_PID=4194303";

#[test]
fn a_batch_script_or_a_shell_under_slurm_starts_its_own_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let expected = undisturbed_hash(folder.path(), 2);
    for variables in [
        format!("{BATCH} ENVIRONMENT=production"),
        // Slurm 26.05 adds the batch step's id, which slurm.h gives as 0xfffffffb.
        format!("{BATCH} SLURM_STEP_ID=-5 SLURM_STEPID=-5"),
        format!("{BATCH} SLURM_STEP_ID=4294967291"),
        SHELL.into(),
        format!("{SHELL} SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=4"),
        // The shell of `salloc -n 4` with `use_interactive_step`, whose id is 0xfffffffa.
        format!("{SHELL} SLURM_NTASKS=4 SLURM_TASKS_PER_NODE=4 SLURM_STEP_ID=4294967290"),
    ] {
        let mut train =
            with_variables(distkit(&format!("{TRAIN} --steps 2 --ranks 2")), &variables);
        let job = finish(train.current_dir(folder.path())).succeeded();
        assert!(job.stderr.contains("on 2 ranks"), "{variables}: {job:#?}");
        assert_eq!(job.json()["weights_hash"], expected);
    }
}

/// A pod of a `TrainJob`: Kubeflow Trainer 2 at commit 0079881, in `plugins/torch/torch.go`.
fn train_job(pod: usize, port: u16) -> String {
    format!(
        "PET_NNODES=2 PET_NPROC_PER_NODE=auto PET_NODE_RANK={pod} PET_MASTER_ADDR=localhost \
         PET_MASTER_PORT={port}"
    )
}

/// A pod of a `PyTorchJob` with `nprocPerNode: "4"`: Training Operator 1.7, in `pytorch/envvar.go`.
fn pytorch_job(pod: usize, port: u16) -> String {
    let shared = train_job(pod, port);
    format!("{shared} PET_NPROC_PER_NODE=4 {} WORLD_SIZE=8", old_pytorch_job(pod, port))
}

/// The same file at commit 1417bbc, before it set torchrun's options.
fn old_pytorch_job(pod: usize, port: u16) -> String {
    format!("MASTER_ADDR=localhost MASTER_PORT={port} RANK={pod} WORLD_SIZE=2")
}

/// The variables of a pod, given its number and the master's port.
type Variables = fn(usize, u16) -> String;

fn start_pods(variables: Variables, words: &str) -> ([Running; 2], Master) {
    let master = Master::new();
    let start = |pod| {
        let mut command = with_variables(distkit(words), &variables(pod, master.port()));
        Running::start(command.env("DISTKIT_TIMEOUT", "60"))
    };
    ([0, 1].map(start), master)
}

#[test]
fn the_pods_of_a_kubeflow_job_train_together() {
    let folder = tempfile::tempdir().unwrap();
    let expected = undisturbed_hash(folder.path(), 2);
    let data = folder.path().join("text");
    let train = TRAIN.replace("--data text", &format!("--data {} --steps 2", data.display()));
    for variables in [train_job, pytorch_job, old_pytorch_job] {
        let (pods, _master) = start_pods(variables, &train);
        let [first, second] = pods.map(|pod| pod.finish().succeeded());
        assert!(first.stderr.contains("on 2 ranks") && second.stdout.is_empty(), "{first:#?}");
        assert_eq!(first.json()["weights_hash"], expected);
    }
}

#[test]
fn launchers_in_the_pods_of_a_kubeflow_job_start_one_job() {
    let run = format!("run -n 2 --no-prefix -- {DISTKIT} {BENCH}");
    let bench = format!("{BENCH} --ranks 4");
    let cases: [(Variables, _); 5] = [
        (train_job, &run),
        (pytorch_job, &run),
        (old_pytorch_job, &run),
        (train_job, &bench),
        (pytorch_job, &bench),
    ];
    for (variables, words) in cases {
        let ([first, second], _master) = start_pods(variables, words);
        met(first.finish(), 4, "shm");
        assert_eq!(second.finish().succeeded().stdout, "");
    }
}

#[test]
fn pods_that_kubeflow_does_not_number_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    write_text(folder.path());
    // With an `elasticPolicy`: Training Operator at commit 1ceb5d0, in `pytorch/elastic.go`.
    let elastic = "PET_RDZV_ENDPOINT=job-worker-0:23456 PET_RDZV_BACKEND=c10d";
    for (pods, cause) in [("1:4", "elastic job"), ("2", "PET_NODE_RANK is not set")] {
        let variables = format!("{elastic} PET_NNODES={pods}");
        let mut train = with_variables(distkit(&format!("{TRAIN} --steps 1")), &variables);
        finish(train.current_dir(folder.path())).failed(1, cause);
        finish(&mut with_variables(distkit("run -n 1 -- true"), &variables)).failed(2, cause);
    }
}
