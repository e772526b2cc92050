mod contract;
mod file;
mod random_queries;
mod search;
