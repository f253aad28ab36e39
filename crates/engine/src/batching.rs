//! Bounds the memory of a store call by splitting its items into batches.

/// Groups `(item, size_bytes)` pairs into batches of about 1 MiB, and returns each batch with its
/// total size in bytes.
pub fn chunk_by_size<T>(items: impl IntoIterator<Item = (T, usize)>) -> Vec<(Vec<T>, usize)> {
    const TARGET_BATCH_BYTES: usize = 1 << 20;
    let mut batches: Vec<(Vec<T>, usize)> = Vec::new();
    for (item, size_bytes) in items {
        match batches.last_mut().filter(|(_, total_bytes)| *total_bytes < TARGET_BATCH_BYTES) {
            Some((batch, total_bytes)) => {
                batch.push(item);
                *total_bytes += size_bytes;
            }
            None => batches.push((vec![item], size_bytes)),
        }
    }
    batches
}
