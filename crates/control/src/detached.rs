use hookrelay_store::StoreError;

/// Runs `task` to completion even if the client disconnects, so that no change is left partially
/// applied.
pub async fn run_detached<T, E>(
    task: impl Future<Output = Result<T, E>> + Send + 'static,
) -> Result<T, E>
where
    T: Send + 'static,
    E: From<StoreError> + Send + 'static,
{
    tokio::spawn(task).await.map_err(|error| StoreError::Unavailable(error.to_string()))?
}
