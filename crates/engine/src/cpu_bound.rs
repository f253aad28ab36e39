//! Keeps long computations from delaying other tasks.

/// Runs `compute`, which processes `input_bytes` bytes. Above 1 MiB it uses `block_in_place`, so
/// that other tasks are not delayed.
pub fn run_cpu_bound<T>(input_bytes: usize, compute: impl FnOnce() -> T) -> T {
    use tokio::runtime::{Handle, RuntimeFlavor::MultiThread};
    const MAX_INLINE_INPUT_BYTES: usize = 1 << 20;
    // `block_in_place` may start a thread, which retains memory, so it is reserved for rare large
    // inputs.
    if input_bytes > MAX_INLINE_INPUT_BYTES && Handle::current().runtime_flavor() == MultiThread {
        tokio::task::block_in_place(compute)
    } else {
        compute()
    }
}
