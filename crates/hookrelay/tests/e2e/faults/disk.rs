//! Simulates a full disk.
//!
//! The disk is a tmpfs in a private mount namespace, which needs no root and is removed on exit.
//! Where mounting is not permitted, as in most containers, the writing processes get a file size
//! limit (`RLIMIT_FSIZE`) instead.

use std::{
    env, fs,
    io::{self, ErrorKind},
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    path::Path,
    process::{Command, Output},
};

use tempfile::TempDir;

/// Set in the subprocess that `run_test_in_subprocess` starts.
const DISK_FULL_METHOD_ENV: &str = "HOOKRELAY_TEST_DISK_FULL_METHOD";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DiskFullMethod {
    Tmpfs,
    FileSizeLimit,
}

impl DiskFullMethod {
    /// Returns `None` unless this process was started by `run_test_in_subprocess`.
    pub fn from_env() -> Option<Self> {
        let method_name = env::var(DISK_FULL_METHOD_ENV).ok()?;
        [Self::Tmpfs, Self::FileSizeLimit]
            .into_iter()
            .find(|method| format!("{method:?}") == method_name)
    }

    /// Runs `test_name` in a subprocess that uses this method. Falls back to `FileSizeLimit` if a
    /// tmpfs cannot be mounted.
    pub async fn run_test_in_subprocess(self, test_name: &str) -> Output {
        let mut unshare_arguments = vec!["unshare", "--mount"];
        if !rustix::process::geteuid().is_root() {
            unshare_arguments.extend(["--map-current-user", "--keep-caps"]);
        }
        // With SIGXFSZ ignored, a write past the limit returns an error, as it does on a full disk.
        let build_command = |wrapper_arguments: &[&str]| {
            let mut command = Command::new("sh");
            command.args(["-c", r#"trap '' XFSZ; exec "$@""#, "-"]).args(wrapper_arguments);
            command
        };
        let mount_point = TempDir::new().unwrap();
        let can_mount = self == Self::Tmpfs
            && try_run_command(
                build_command(&unshare_arguments)
                    .args(["mount", "-t", "tmpfs", "disk"])
                    .arg(mount_point.path()),
            );
        let (full_method, mut command) = if can_mount {
            (self, build_command(&unshare_arguments))
        } else {
            (Self::FileSizeLimit, build_command(&[]))
        };
        command.arg(env::current_exe().unwrap()).args(["--exact", test_name, "--nocapture"]);
        command.env(DISK_FULL_METHOD_ENV, format!("{full_method:?}"));
        tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap()
    }
}

/// Runs `command` and returns whether it succeeded.
fn try_run_command(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

pub struct TestDisk {
    directory: TempDir,
    pub full_method: Option<DiskFullMethod>,
}

impl TestDisk {
    pub fn new() -> Self {
        let disk =
            Self { directory: TempDir::new().unwrap(), full_method: DiskFullMethod::from_env() };
        if disk.full_method == Some(DiskFullMethod::Tmpfs) {
            assert!(try_run_command(
                Command::new("mount").args(["-t", "tmpfs", "disk"]).arg(disk.path())
            ));
        }
        // PostgreSQL may run as another user.
        fs::set_permissions(disk.path(), fs::Permissions::from_mode(0o755)).unwrap();
        disk
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Makes writes to the disk fail. `list_writer_pids` returns the processes that write to it,
    /// parents first.
    pub fn fill(&self, list_writer_pids: impl Fn() -> Vec<u32>) {
        if self.full_method.unwrap() == DiskFullMethod::FileSizeLimit {
            return set_file_size_limit(list_writer_pids, "8192");
        }
        // Retry: the resize fails if the files grow past the new size after `statvfs`.
        let try_shrink = |_| {
            let stats = rustix::fs::statvfs(self.path()).unwrap();
            self.try_resize(
                &((stats.f_blocks - stats.f_bfree) * stats.f_frsize + (4 << 20)).to_string(),
            )
        };
        assert!((0..100).any(try_shrink));
        let mut filler_file = fs::File::create(self.path().join("filler")).unwrap();
        let error = io::copy(&mut io::repeat(0), &mut filler_file).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    /// Reverts `fill`, so that writes succeed again.
    pub fn release_space(&self, list_writer_pids: impl Fn() -> Vec<u32>) {
        if self.full_method.unwrap() == DiskFullMethod::FileSizeLimit {
            return set_file_size_limit(list_writer_pids, "unlimited");
        }
        fs::remove_file(self.path().join("filler")).unwrap();
        assert!(self.try_resize("50%"));
    }

    /// Remounts the tmpfs with the mount option `size`. Returns whether that succeeded.
    fn try_resize(&self, size: &str) -> bool {
        try_run_command(
            Command::new("mount").arg(format!("-oremount,size={size}")).arg(self.path()),
        )
    }
}

impl Drop for TestDisk {
    fn drop(&mut self) {
        if self.full_method == Some(DiskFullMethod::Tmpfs) {
            try_run_command(Command::new("umount").arg("--lazy").arg(self.path()));
        }
    }
}

/// Sets the soft file size limit of each writer. The second pass covers children forked during the
/// first. Processes that have exited are skipped.
fn set_file_size_limit(list_writer_pids: impl Fn() -> Vec<u32>, limit_bytes: &str) {
    for pid in (0..2).flat_map(|_| list_writer_pids()) {
        let Ok(metadata) = fs::metadata(format!("/proc/{pid}")) else { continue };
        let mut command = Command::new("prlimit");
        command.args([format!("--pid={pid}"), format!("--fsize={limit_bytes}:")]).current_dir("/");
        try_run_command(command.uid(metadata.uid()).gid(metadata.gid()));
    }
}
