//! A plan is a stored preview. The token that created it can apply it while the affected state is
//! unchanged.

use std::{sync::Arc, time::Duration};

use hookrelay_api_types::{Credentials, Plan, Receipt};
use hookrelay_engine::Clock;
use hookrelay_registry::Keyring;
use hookrelay_store::{CiphertextLocation, PageRequest, ReceiptFilter, Store, StoreError};
use serde::{Deserialize, Serialize};

use super::{Change, Changes, apply_options::ApplyOptions, receipts::build_receipt};
use crate::{authorization::principal::Principal, error::Error, json::encrypt_json, seed::Seed};

const PLAN_TTL: Duration = Duration::from_mins(5);
const MAX_LISTED_PLANS: usize = 50;

/// A plan with everything needed to apply it. Encrypted at rest.
#[derive(Serialize, Deserialize)]
struct StoredPlan {
    plan: Plan,
    token_hash: Option<String>,
    change: Change,
    seed: Seed,
    #[serde(rename = "state")]
    fingerprint: String,
    /// The credentials that applying the plan generates, kept for a client that lost the first
    /// response.
    credentials: Vec<Credentials>,
}

/// Stores previews as plans, and applies them.
pub struct Plans {
    pub(crate) store: Store,
    pub(crate) clock: Clock,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) changes: Arc<Changes>,
}

impl Plans {
    /// Previews `change` and stores it for [`Self::apply_plan`].
    pub async fn create_plan(&self, principal: &Principal, change: Change) -> Result<Plan, Error> {
        let (seed, now) = (Seed::new()?, self.clock.now());
        let preview_result = self.changes.compute_preview(principal, &change, &seed).await?;
        let id = format!("pln_{}", hex::encode(seed.derive_bytes("plan", "", 12)));
        let plan = Plan { id, expires_at: now + PLAN_TTL, preview: preview_result.preview };
        let (token_hash, fingerprint, credentials) =
            (principal.token_hash.clone(), preview_result.fingerprint, preview_result.credentials);
        let stored_plan = StoredPlan { plan, token_hash, change, seed, fingerprint, credentials };
        let Plan { id, expires_at, .. } = &stored_plan.plan;
        let ciphertext =
            encrypt_json(&self.keyring, &CiphertextLocation::for_plan(id), &stored_plan)?;
        self.store.plans().add_plan(id, &principal.name, &ciphertext, (now, *expires_at)).await?;
        Ok(stored_plan.plan)
    }

    /// Returns the principal's most recent unexpired plans.
    pub async fn list_plans(&self, principal: &Principal) -> Result<Vec<Plan>, Error> {
        Ok(self
            .load_plans(principal, None)
            .await?
            .into_iter()
            .map(|stored_plan| stored_plan.plan)
            .collect())
    }

    pub async fn get_plan(&self, principal: &Principal, plan_id: &str) -> Result<Plan, Error> {
        self.load_plans(principal, Some(plan_id))
            .await?
            .pop()
            .map(|stored_plan| stored_plan.plan)
            .ok_or(build_plan_not_found_error())
    }

    /// Applies the plan `plan_id`. Idempotent: a retry returns the same receipt and, until the plan
    /// expires, the same credentials.
    pub async fn apply_plan(&self, principal: &Principal, plan_id: &str) -> Result<Receipt, Error> {
        let Some(stored_plan) = self.load_plans(principal, Some(plan_id)).await?.pop() else {
            return self
                .find_plan_receipt(principal, plan_id)
                .await?
                .ok_or(build_plan_not_found_error());
        };
        let StoredPlan { change, seed, fingerprint, credentials, .. } = stored_plan;
        if let Some(receipt) = self.find_plan_receipt(principal, plan_id).await? {
            return Ok(Receipt { credentials, ..receipt });
        }
        match self
            .changes
            .apply_with_options(
                principal,
                change,
                ApplyOptions { seed, plan_id_and_fingerprint: Some((plan_id.into(), fingerprint)) },
            )
            .await
        {
            Ok(receipt) => Ok(receipt),
            // A concurrent request may have applied the plan.
            Err(error @ (Error::Conflict(_) | Error::Store(StoreError::Rejected(_)))) => {
                let receipt = self
                    .find_plan_receipt(principal, plan_id)
                    .await?
                    .filter(|receipt| receipt.count > 0);
                Ok(Receipt { credentials, ..receipt.ok_or(error)? })
            }
            Err(error) => Err(error),
        }
    }

    async fn load_plans(
        &self,
        principal: &Principal,
        plan_id: Option<&str>,
    ) -> Result<Vec<StoredPlan>, Error> {
        let now = self.clock.now();
        let ciphertexts =
            self.store.plans().list_plans(&principal.name, plan_id, now, MAX_LISTED_PLANS).await?;
        let decrypt_plan = |(plan_id, ciphertext): &(String, Vec<u8>)| {
            let plaintext =
                self.keyring.decrypt(&CiphertextLocation::for_plan(plan_id), ciphertext)?;
            serde_json::from_str(&plaintext).ok()
        };
        let has_same_token =
            |stored_plan: &StoredPlan| stored_plan.token_hash == principal.token_hash;
        Ok(ciphertexts.iter().filter_map(decrypt_plan).filter(has_same_token).collect())
    }

    async fn find_plan_receipt(
        &self,
        principal: &Principal,
        plan_id: &str,
    ) -> Result<Option<Receipt>, Error> {
        let filter = ReceiptFilter {
            row_id: None,
            principal: Some(&principal.name),
            plan_id: Some(plan_id),
        };
        let stored_receipt = self
            .store
            .receipts()
            .list_receipts(filter, PageRequest { before_row_id: None, limit: 1 })
            .await?
            .pop();
        Ok(stored_receipt.map(build_receipt))
    }
}

fn build_plan_not_found_error() -> Error {
    Error::NotFound(
        "plan; a plan expires after 5 minutes and is valid only for the token that created it",
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn storage_format_1_json_round_trips() {
        let stored_json = json!({
            "plan": {
                "id": "pln_0a1b", "expiresAt": "2027-01-02T15:04:05.678Z",
                "change": { "kind": "revoke-token", "name": "ci" }, "count": 1,
                "effects": [{
                    "kind": "github-hook", "name": "shop", "action": "finish-rotation",
                    "before": { "rate": "1/s" }, "after": { "rate": "2/s" }, "notes": ["note"],
                }],
            },
            "token_hash": "9f86d081",
            "change": { "kind": "revoke-token", "name": "ci" },
            "seed": vec![7; 32],
            "state": "c3ab8ff1",
            "credentials": [{
                "kind": "source", "name": "shop", "path": "/hooks/shop",
                "url": "https://relay.example/hooks/shop", "email": "in+abc@relay.example",
                "secret": "secret", "token": "hkr_abc",
            }],
        });
        assert_eq!(json!(StoredPlan::deserialize(&stored_json).unwrap()), stored_json);
    }
}
