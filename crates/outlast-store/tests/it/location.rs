//! What a store's URL can say, and what is shown of it.

use outlast_store::Location;

use crate::databases::Fresh;

#[tokio::test]
async fn a_password_is_never_shown() {
    assert_eq!(Location::shown("mysql://me:s%40cret@db:1/a?readers=2"), "mysql://me:***@db:1/a?readers=2");
    assert_eq!(Location::shown("folder/a@b.db"), "folder/a@b.db");
    let mistakes = [
        "postgres://me:secret/a",
        "postgres://me:1/secret@db/a",
        "postgres://me:1?secret@db/a",
        "postgres://me:1#secret@db/a",
        "postgres:/me:secret@db/a",
        "postgres://db/a?password=x&secret",
        "host=db password=secret",
        "jdbc:mysql://me:secret@db/a",
        "postgres://me:a@secret@db/a?colour=red",
        "mysql://me:secret@db/a?colour=red",
        "mysql://me:secret@db/a?sslmode=perhaps",
        "mysql://me:secret@db",
        "me:secret@tcp(db:3306)/a",
    ];
    for text in mistakes {
        let error = match text.parse::<Location>() {
            Ok(location) => format!("{location:?}: {}", location.open().await.err().unwrap()),
            Err(error) => error.to_string(),
        };
        assert!(!format!("{} {error}", Location::shown(text)).contains("secret"), "{text}: {error}");
    }
}

async fn check_tls(variable: &str, cases: &[(&str, &str, Option<&str>)]) {
    let (database, ca) = (Fresh::new(variable).await, std::env::var("TEST_DATABASE_CA").unwrap());
    for (host, options, refusal) in cases {
        let mut url = database.0.clone();
        url.set_host(Some(host)).unwrap();
        url.set_query(Some(&options.replace("FILE", &ca)));
        match (Fresh(url).location().open().await.err().map(|error| error.to_string()), refusal) {
            (Some(error), Some(words)) if error.contains(words) => {}
            (None, None) => {}
            (error, _) => panic!("{host} with {options}: {error:?}"),
        }
    }
}

#[tokio::test]
#[ignore = "needs a database: see interop/databases.py"]
async fn tls_on_database_postgres() {
    let cases = [
        ("127.0.0.1", "sslmode=require", None),
        ("localhost", "sslrootcert=FILE", None),
        ("127.0.0.1", "sslrootcert=FILE", Some("not valid for name")),
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert=FILE", None),
        ("localhost", "sslmode=verify-ca&sslrootcert=/dev/null", Some("UnknownIssuer")),
        ("localhost", "sslmode=require&sslrootcert=/dev/null", Some("UnknownIssuer")),
        ("localhost", "sslmode=verify-full", Some("certificate")),
        ("localhost", "sslmode=verify-ca", Some("needs sslrootcert")),
    ];
    check_tls("TEST_POSTGRES", &cases).await;
    // It has no certificate.
    let cases = [("localhost", "sslmode=prefer", None), ("localhost", "sslmode=require", Some("TLS"))];
    check_tls("TEST_PGBOUNCER", &cases).await;
}

#[tokio::test]
#[ignore = "needs a database: see interop/databases.py"]
async fn tls_on_database_mysql() {
    let cases = [
        ("127.0.0.1", "ssl-mode=REQUIRED", None),
        ("localhost", "ssl-mode=VERIFY_IDENTITY&ssl-ca=FILE", None),
        ("127.0.0.1", "ssl-ca=FILE", Some("not valid for name")),
        ("localhost", "ssl-mode=VERIFY_CA&ssl-ca=FILE", None),
        ("localhost", "ssl-mode=VERIFY_IDENTITY", Some("UnknownIssuer")),
    ];
    check_tls("TEST_MYSQL", &cases).await;
}
