// Package apierrors looks like a stand-in for package errors, but its AsType takes no error.
package apierrors

type Error interface{ AsType() bool }
