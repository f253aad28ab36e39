//! The lifetime of tokens, sessions and login links.

use std::time::Duration;

use hookrelay_control::{Error, Principal, SESSION_TTL};
use hookrelay_model::Grant;
use serde_json::json;

use crate::harness::{TestRelay, advance_time, assert_error};

const MINUTE: Duration = Duration::from_mins(1);

#[tokio::test]
async fn unknown_token_is_unauthenticated() {
    let relay = TestRelay::start_empty().await;
    let token = relay.create_token(json!({ "name": "app", "grants": ["read"] })).await;
    let hash = relay.authenticate_token(&token).await.unwrap().token_hash.unwrap();
    for candidate in ["", "hkr_", "admin", &token[..token.len() - 1], &format!("{token}a"), &hash] {
        assert_error!(relay.authenticate_token(candidate).await, Error::Unauthenticated);
    }
}

#[tokio::test]
async fn expiry_rotation_and_revocation_invalidate_a_token_its_sessions_and_its_links() {
    // Each case has the change to apply, and whether the token stays valid for another minute.
    for (change, has_overlap) in [
        (None, true),
        (Some(json!({ "kind": "rotate-token", "name": "app", "overlap": "1m" })), true),
        (Some(json!({ "kind": "rotate-token", "name": "app" })), false),
        (Some(json!({ "kind": "revoke-token", "name": "app" })), false),
    ] {
        let relay = TestRelay::start_empty().await;
        let expires_at = change.is_none().then(|| relay.engine.clock.now() + MINUTE);
        let token = relay
            .create_token(json!({ "name": "app", "grants": ["read"], "expiresAt": expires_at }))
            .await;
        let (sessions, principal) =
            (&relay.control.sessions, relay.authenticate_token(&token).await.unwrap());
        let session = sessions.start_session(&principal).await.unwrap();
        let (code, _) = sessions.create_login_link(&principal).await.unwrap();

        let credentials = match change {
            Some(change) => relay.apply_change(change).await.credentials,
            None => Vec::new(),
        };
        if has_overlap {
            relay.authenticate_token(&token).await.unwrap();
            sessions.authenticate_session(session.expose()).await.unwrap();
            advance_time(MINUTE).await;
        }
        assert_error!(relay.authenticate_token(&token).await, Error::Unauthenticated);
        assert_error!(
            sessions.authenticate_session(session.expose()).await,
            Error::Unauthenticated
        );
        assert_error!(sessions.redeem_login_link(code.expose()).await, Error::Unauthenticated);
        for new_token in credentials.into_iter().filter_map(|credentials| credentials.token) {
            assert_eq!(relay.authenticate_token(&new_token).await.unwrap().grants, [Grant::Read]);
        }
    }
}

#[tokio::test]
async fn expiring_admin_cannot_obtain_a_longer_lived_token() {
    let relay = TestRelay::start_empty().await;
    let expires_at = relay.engine.clock.now() + MINUTE;
    let creator = &relay
        .create_principal(
            json!({ "name": "temporary", "grants": ["admin"], "expiresAt": expires_at }),
        )
        .await;
    relay.create_token(json!({ "name": "permanent", "grants": ["admin"] })).await;
    let build_change = |expiry| json!({ "kind": "create-token", "token": { "name": "new", "grants": ["read"], "expiresAt": expiry } });

    for change in [
        build_change(Some(expires_at + MINUTE)),
        json!({ "kind": "rotate-token", "name": "permanent" }),
    ] {
        assert_error!(relay.apply_change_as(creator, change).await, Error::Invalid(_));
    }
    relay.apply_change_as(creator, build_change(None)).await.unwrap();
    assert_eq!(
        relay.control.tokens.get_token(creator, "new").await.unwrap().expires_at,
        Some(expires_at)
    );
}

#[tokio::test]
async fn session_has_its_tokens_grants_and_scope_until_it_ends_or_expires() {
    let relay = TestRelay::start_empty().await;
    let sessions = &relay.control.sessions;
    let principal = relay
        .create_principal(json!({ "name": "app", "grants": ["read"], "sinks": ["erp"] }))
        .await;
    let ended_session = sessions.start_session(&principal).await.unwrap();
    let session = sessions.start_session(&principal).await.unwrap();

    sessions.end_session(ended_session.expose()).await.unwrap();
    assert_error!(
        sessions.authenticate_session(ended_session.expose()).await,
        Error::Unauthenticated
    );
    advance_time(SESSION_TTL - MINUTE).await;
    let session_principal = sessions.authenticate_session(session.expose()).await.unwrap();
    assert_eq!(json!(session_principal.to_view()), json!(principal.to_view()));
    advance_time(2 * MINUTE).await;
    assert_error!(sessions.authenticate_session(session.expose()).await, Error::Unauthenticated);

    let without_token = Principal::new("app", vec![Grant::Read]);
    assert_error!(sessions.start_session(&without_token).await, Error::Forbidden(Grant::Admin));
}

#[tokio::test]
async fn login_link_is_single_use_expires_and_is_not_a_session() {
    let relay = TestRelay::start_empty().await;
    let sessions = &relay.control.sessions;
    let (code, _) = sessions.create_login_link(&relay.admin).await.unwrap();
    let (unused_code, _) = sessions.create_login_link(&relay.admin).await.unwrap();
    let session = sessions.start_session(&relay.admin).await.unwrap();

    assert_error!(sessions.authenticate_session(code.expose()).await, Error::Unauthenticated);
    assert_error!(sessions.redeem_login_link(session.expose()).await, Error::Unauthenticated);
    assert_eq!(sessions.redeem_login_link(code.expose()).await.unwrap().grants, [Grant::Admin]);
    assert_error!(sessions.redeem_login_link(code.expose()).await, Error::Unauthenticated);
    advance_time(11 * MINUTE).await;
    assert_error!(sessions.redeem_login_link(unused_code.expose()).await, Error::Unauthenticated);
}
