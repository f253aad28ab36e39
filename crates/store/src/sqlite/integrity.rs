//! Checks the structure of every database page.

use rusqlite::InterruptHandle;

use super::{Sqlite, open_reader, run_blocking};
use crate::StoreError;

struct InterruptOnDrop(InterruptHandle);

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        self.0.interrupt();
    }
}

impl Sqlite {
    pub async fn check_integrity(&self) -> Result<(), StoreError> {
        match self.run_quick_check("1").await?.lines().last().unwrap_or_default() {
            // A repair leaves unused pages. They are reported only after all other pages were checked.
            result if result == "ok" || result.ends_with("never used") => Ok(()),
            problem => Err(StoreError::Damaged(problem.into())),
        }
    }

    /// Returns the first row of `PRAGMA quick_check(argument)`, which has all problems of pages.
    /// Uses its own connection, so that it delays no query. Dropping the future stops the check.
    pub(super) async fn run_quick_check(&self, argument: &str) -> Result<String, StoreError> {
        let (connection, sql) =
            (open_reader(&self.path)?, format!("PRAGMA quick_check({argument})"));
        let _guard = InterruptOnDrop(connection.get_interrupt_handle());
        run_blocking(move || Ok(connection.query_row(&sql, [], |row| row.get("quick_check"))?))
            .await
    }
}
